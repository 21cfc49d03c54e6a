"""From folders of footage to tables of files and clips."""
