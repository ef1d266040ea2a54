"""Other frameworks' formats. The rest of ccwf names none of them."""
