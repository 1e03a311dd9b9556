"""Files in and out: video, corpora, the rendered corpus, saved models and features."""
