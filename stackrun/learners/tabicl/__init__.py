"""TabICL, a pretrained model that learns in context."""
