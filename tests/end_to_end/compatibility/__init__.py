"""Checks that today's code keeps what released commits promised: their stored data, and their public names.

Everything that the tests compare against was produced by running a release. To add the next one:

    python -m tests.end_to_end.compatibility.record COMMIT

That needs git, PostgreSQL and Redis. It writes `releases/COMMIT/`, and adds the commit's names to `public_names.txt`.
The tests find the new folder by themselves, and do not need git.
"""
