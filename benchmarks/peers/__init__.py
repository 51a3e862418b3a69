"""What a user would write without mqjax. Each has `make_targets` and `make_train`."""
