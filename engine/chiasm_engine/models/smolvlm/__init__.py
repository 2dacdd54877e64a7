"""SmolVLM and SmolVLM2: a SigLIP tower over square tiles, and a Llama decoder."""
