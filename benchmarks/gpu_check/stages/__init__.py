"""The steps that `plan` names. Each is a function of a `Job`, to which it reports figures and checks."""
