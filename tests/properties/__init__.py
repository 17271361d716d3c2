"""Random arguments and strict references for each module and each registered operator."""
