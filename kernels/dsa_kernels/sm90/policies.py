"""L2 cache policies, as `createpolicy` encodes them on Hopper."""

READ_AGAIN = 0x1000000000000000
READ_ONCE = 0x12F0000000000000  # evicted first, so streaming through it displaces little else
