"""Budget, idle causes, replay, comparison, ranks and findings. Returns frozen results and prints nothing."""
