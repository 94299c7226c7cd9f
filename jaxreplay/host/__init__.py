"""Steps envs on the host, and transfers their steps to the device."""
