"""Ways to execute a step of a model: module by module, as one compiled call on a CPU, or in CUDA graphs."""
