"""What the steps of a run share: the federation, the output folder and the user's console."""
