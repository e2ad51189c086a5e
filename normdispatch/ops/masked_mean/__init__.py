"""The mean of the selected values, which is an attached zero when none is selected."""
