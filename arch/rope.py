"""RoPE scaling under HF's names."""


def by_wavelength(factor: float, low: float, high: float, length: int) -> dict[str, object]:
    """What Megatron's `use_rope_scaling` does in any family; HF names it after Llama 3.1."""
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": length,
    }
