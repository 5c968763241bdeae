"""What a run can learn. xsagpt/task.py has the interface; translation/ has a third task."""
