"""What code and objects mean: instructions, references, signatures, classes and fields."""
