"""From features to words, times and probabilities, in tensor ops. docs/search.md gives the equations."""
