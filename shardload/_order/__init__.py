"""Who gets which sample, and when: pure functions of integers. No torch here."""
