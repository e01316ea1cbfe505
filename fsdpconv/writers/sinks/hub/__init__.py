"""A repository on the Hugging Face Hub, written in one commit."""
