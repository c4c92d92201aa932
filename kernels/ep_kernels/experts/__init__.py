"""The fused experts: group the picks, multiply twice, and sum each row's picks."""
