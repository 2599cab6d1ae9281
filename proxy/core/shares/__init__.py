"""Fair shares of whatever is bounded: first among apps, then among payers or addresses.

While there is room, anyone may use it, since all callers may come through one load balancer. When
it is full, whoever holds most is the one refused or cut. `usage` decides who that is; `holdings`
and `queue` apply it to what can be taken back and to what waits its turn.
"""
