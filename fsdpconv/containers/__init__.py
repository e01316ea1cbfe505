"""The file formats that hold tensors: pickles, torch files and safetensors."""
