STEPS = [f"batch_norm.{step}" for step in ("moments", "normalise", "sums", "input_gradient")]
