"""Who goes next: shares, queues, backfill, reservations and preemption. It is pure, and knows no job."""
