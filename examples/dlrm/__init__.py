"""The parts of train_dlrm.py: its data, its model and its report."""
