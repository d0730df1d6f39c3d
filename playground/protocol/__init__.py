"""The text protocol: the prompt renderer and completion parser that evaluation, SFT and RL share."""
