from ._fake.release import record

SchedulingParams = record("SchedulingParams")
