"""A chat's images, audio and video: fetch them, decode them within limits, and attach them."""
