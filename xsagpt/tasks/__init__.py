"""What a run can learn. xsagpt/tasks/task.py has the interface, and a plug-in may add one."""
