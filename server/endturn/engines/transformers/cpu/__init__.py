"""Faster float32 layers for CPUs, where reading weights and calling operators dominate a step."""
