"""One decoder for each form of clip. All give timed frames, whose pixels are converted on demand."""
