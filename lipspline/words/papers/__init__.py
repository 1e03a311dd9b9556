"""The word models of Wang 2008 and Luettin 1996."""
