"""Learning from existing behavior: logged datasets and teacher policies."""
