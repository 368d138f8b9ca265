"""The text of an answer: generating it from a proof, and checking that a model's text matches the proof."""
