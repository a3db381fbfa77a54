"""Reading and writing every checkpoint layout, and preparing weights for fine-tuning."""
