"""The settings that MindSpore keeps for a whole process: the device, the execution mode and the parallel context."""
