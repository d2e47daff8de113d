"""What surrounds a layer's selection and attention: projections, RoPE and cache writes."""
