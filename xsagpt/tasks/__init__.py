"""What a run can learn. xsagpt/task.py has the interface, and a plug-in may add one."""
