"""Running unattended: schedules, sensors, alerts and upkeep."""
