"""Operations on tensors: each in plain torch, and on faster back ends with the same signature."""
