"""DeepSeek-VL2: a SigLIP tower over padded tiles, and a mixture of experts, mostly with MLA."""
