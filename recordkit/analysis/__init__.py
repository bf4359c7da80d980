"""Working with what was recorded: pictures, exports, reports and plots."""
