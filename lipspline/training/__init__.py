"""Training by gradient: pretraining an encoder on unlabelled video, and fine-tuning a `LipReader`."""
