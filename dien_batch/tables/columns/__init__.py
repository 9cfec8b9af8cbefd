"""One column at a time: ids, times, categories and labels in the forms that writers give them."""
