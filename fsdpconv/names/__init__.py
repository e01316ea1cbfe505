"""The names that trainers give to tensors, as tables of rules that lead to the published names and back."""
