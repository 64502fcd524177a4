"""What is particular to each library that builds on a framework, private names included."""
