"""Apply and check the user's `features` functions on tables. These modules import pandas."""
