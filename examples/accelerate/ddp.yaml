# A whole copy of the model on each GPU: for LoRA. Pass --num_processes for your number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 8
