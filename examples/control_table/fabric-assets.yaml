# It makes up the control table and the files, once.
setup: [Sample data]
