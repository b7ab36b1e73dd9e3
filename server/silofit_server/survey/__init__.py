"""The survey: the sites agree on columns, levels, missing values and one scaler."""
