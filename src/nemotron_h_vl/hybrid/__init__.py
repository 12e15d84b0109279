"""The NemotronH language model: Mamba-2, attention and MLP layers."""
