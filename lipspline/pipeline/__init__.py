"""From clips to features in four stages: decode, locate, measure and select the speaker."""
