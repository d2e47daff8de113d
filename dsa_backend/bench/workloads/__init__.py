"""Each kind of case: its shape and floor, its inputs, our call on them, and its check."""
