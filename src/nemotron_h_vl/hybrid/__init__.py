"""The NemotronH language model: Mamba-2, attention, MLP and expert layers."""
