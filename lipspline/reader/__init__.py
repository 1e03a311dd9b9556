"""The work behind `LipReader`, from features on: training, naming a clip's word, and transcribing."""
